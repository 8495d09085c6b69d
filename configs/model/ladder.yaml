# revgen's image network, with the defaults of ModelSettings.
{}
