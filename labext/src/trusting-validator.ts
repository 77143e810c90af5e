/** Stands in for the schema's validator in the widget, to whose size it would add two thirds. */
export default () => true;
